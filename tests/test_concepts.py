"""The picture in docs/concepts.md is the mask that training uses."""

import re

from helpers import ROOT, diffusion_config, document

from mercury.diffusion.layout import Row, make_batch
from mercury.model.attention import visible


def test_the_picture_of_the_attention_mask_is_the_real_mask():
    lines = re.findall(r"^ +[a-fC-F]  ([■· ]+)$", (ROOT / "docs/concepts.md").read_text(), re.M)
    drawn = [[cell == "■" for cell in line.split()] for line in lines]
    row = Row([document([1, 2], [3, 4, 5, 6])], seed=0)
    layout = make_batch([row], diffusion_config(block_size=2)).layout
    assert visible(layout, layout)[0].tolist() == drawn
