"""Several hosts: a launcher starts one bench on each, and the first coordinates the others."""
