"""The pass infrastructure, and generic graph passes that several stages share."""
