"""Read text data sets in the formats in which they are distributed, and tokenize them."""
