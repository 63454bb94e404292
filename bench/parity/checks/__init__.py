"""One file for each family of causes. Each check is a pure function of the evidence."""
