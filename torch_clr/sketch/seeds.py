"""From a caller's generator to the integer seed of one call."""

import torch


def draw_seed(generator: torch.Generator) -> int:
    """Advance the generator by one draw, whatever the size of the batch."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))
