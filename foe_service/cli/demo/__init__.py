"""`foe demo`: real specialists on handwritten digits, with no download and no key."""
