"""The commands of the `splitreel` program."""
