"""The intermediate representation: operator schemas, the graph and its interpreter, analyses and generic passes."""
