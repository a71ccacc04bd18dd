
CASES = []
