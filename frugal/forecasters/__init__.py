"""The models that forecast what asking further experts would gain."""
