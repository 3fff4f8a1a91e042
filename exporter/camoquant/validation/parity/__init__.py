"""Checks that a deployed model matches the simulation. docs/concepts/parity.md derives the tolerances."""
