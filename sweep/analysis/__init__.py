"""What may be concluded from rows. Each question has one answer here, which every other package asks for."""
