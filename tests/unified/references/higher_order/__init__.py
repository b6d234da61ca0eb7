"""The references of the higher-order family."""
