"""One module per operator or family. `registry` finds every `OpSchema` that a module here assigns to a global name."""
