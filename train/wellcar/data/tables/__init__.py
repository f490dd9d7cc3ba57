"""Read tables, in any of the formats that people save them in."""
