"""A LangDiT on token shards, with its tokenizer and GenPPL."""
