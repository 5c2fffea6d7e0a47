"""Labels that have parents: answers at the level of the parents, and children that need their parent."""
