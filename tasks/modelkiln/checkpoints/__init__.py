"""Any source, turned into a config and a tensor index for each part."""
