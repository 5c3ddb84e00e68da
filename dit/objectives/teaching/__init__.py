"""Learning from a teacher's features of the clean image: REPA's alignment, and REG's class token."""
