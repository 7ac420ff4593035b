"""The Python interface: the functions and classes that `foe_service` exports."""
