"""The tests that every backend passes. A marker names the capability that one needs."""
