"""One request on one device: what it is, which way it goes, and the programs and lanes that run it."""
