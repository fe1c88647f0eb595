"""Wire formats. No scheduling decision is made here."""
