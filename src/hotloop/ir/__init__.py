"""What programs are made of: dtypes, sizes, ops, graphs and their derivatives."""
