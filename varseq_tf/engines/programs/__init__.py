"""The compiler from a cell's `call` to a program for the native engine."""
