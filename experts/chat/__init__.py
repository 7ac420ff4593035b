"""The three chat APIs: a codec for each, and the dialects in which providers speak them."""
