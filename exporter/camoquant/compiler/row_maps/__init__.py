"""Row index maps: the conversion of a subgraph of data movement ops to one table."""
