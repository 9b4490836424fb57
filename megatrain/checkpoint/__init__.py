"""One checkpoint format for every engine and rank count."""
