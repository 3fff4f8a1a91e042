"""The public Python API: one module for each command, and the stages and records that the commands share."""
