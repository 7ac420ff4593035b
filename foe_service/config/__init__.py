"""`foe.yaml`, read and checked."""
