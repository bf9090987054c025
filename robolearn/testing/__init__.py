"""What users rehearse and check with: device emulators, and tests of their own robots."""
