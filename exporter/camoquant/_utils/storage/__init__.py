"""File system locks, temporary paths and transactions. The only third-party dependency is filelock."""
