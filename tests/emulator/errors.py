"""None is a GraphoptError, so that nothing in graphopt takes one for a user's mistake."""


class KernelFault(AssertionError):
    """A launch went out of bounds, broke a promise of alignment, or raced."""


class CaptureFault(AssertionError):
    """A capture did what HIP forbids in one, or a replay touched memory that was freed."""


class NotEmulated(Exception):
    """The emulator cannot run this, which says nothing about the kernel."""
