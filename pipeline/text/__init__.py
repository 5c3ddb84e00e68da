"""Documents as users have them, and tokenizers."""
