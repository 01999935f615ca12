"""FlexAttention's BlockMask, converted, against FlexAttention itself."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import bandattn
from bandattn.compat import flex

BATCH, HEADS, SQ, SK = 2, 4, 45, 70
DOCUMENTS = torch.stack([torch.arange(SK) // 20, torch.arange(SK) // 33])

# Each rule, and whether a key_range can say it.
RULES = {
    "all": (lambda b, h, i, j: i >= 0, True),
    "none": (lambda b, h, i, j: i < 0, True),
    "causal": (lambda b, h, i, j: i >= j, True),
    "window": (lambda b, h, i, j: (i + 25 >= j) & (i + 25 - j < 9), True),
    "documents": (lambda b, h, i, j: (DOCUMENTS[b, i] == DOCUMENTS[b, j]) & (i >= j), True),
    "blocks by head": (lambda b, h, i, j: ((j // 16 + h) % 2 == 0) & (j <= i + 20), True),
    "dilated": (lambda b, h, i, j: (i - j) % 3 == 0, False),
    "window by head": (lambda b, h, i, j: (i - j).abs() < 3 + 5 * h, False),
}

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def attend(options):
    q, (k, v) = torch.randn(BATCH, HEADS, SQ, 8), torch.randn(2, BATCH, 2, SK, 8)
    out = bandattn.attention(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    return out.transpose(1, 2), (q, k, v)


@pytest.mark.parametrize("name", RULES)
def test_rules(name):
    rule, is_a_range = RULES[name]
    block_mask = create_block_mask(rule, BATCH, HEADS, SQ, SK, "cpu", BLOCK_SIZE=(8, 16))
    options = flex.mask(block_mask, batch=BATCH, heads=HEADS)
    assert ("mask" not in options) == is_a_range
    out, tensors = attend(options)
    torch.testing.assert_close(
        out, flex_attention(*tensors, block_mask=block_mask, enable_gqa=True)
    )


def test_given_blocks_and_a_rule_that_uses_the_shared_axes():
    """Entries past a count mean nothing, and a full block ignores the rule."""
    partial = torch.tensor([1, 0]), torch.tensor([[2, 0, 0], [1, 1, 1]])
    full = torch.tensor([1, 2]), torch.tensor([[1, 0, 0], [2, 0, 1]])
    block_mask = BlockMask.from_kv_blocks(
        *partial,
        *full,
        BLOCK_SIZE=32,
        mask_mod=lambda b, h, i, j: j < 65 + b + h,
        seq_lengths=(SQ, SK),
    )
    options = flex.mask(block_mask, batch=BATCH, heads=HEADS)
    seen = (
        bandattn.weights(torch.zeros(BATCH, SQ, HEADS, 1), torch.zeros(BATCH, SK, 1, 1), **options)
        > 0
    )
    j, ends = torch.arange(SK), 65 + torch.arange(BATCH)[:, None] + torch.arange(HEADS)
    assert (seen[:, :, :32] == ((j >= 32) & (j < ends[..., None, None]))).all()
    assert (seen[:, :, 32:] == ((j < 32) | (j >= 64))).all()


def test_other_sizes_are_refused():
    block_mask = create_block_mask(RULES["causal"][0], 3, None, SQ, SK, "cpu")
    with pytest.raises(ValueError, match="made for 3 sequences"):
        flex.mask(block_mask, batch=BATCH, heads=HEADS)
