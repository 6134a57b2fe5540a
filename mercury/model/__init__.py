"""The one transformer that every model is an instance of. It knows no loss and no decoder.

    config             `ModelConfig`, and the `LayerSpec` that it derives for each layer
    transformer        the embedding, the stack of layers and the last norm
    layers             one layer: an attention branch and a feed-forward branch
    attention, rope    which tokens attend to which, self-attention and rotary positions
    mlp, moe           the dense feed-forward network, and the mixture of experts
    projection, lora   a weight matrix, which may be quantised, and a low-rank change to one
    norm               RMSNorm and LayerNorm
    time_conditioning  how the noise level modulates the layers
    self_conditioning  how a noisy token reads the previous pass's prediction
    block_drafter      a draft model that fills a block from its target's hidden states
    weights            a model's weights apart from the model, read some rows at a time
    head               from hidden states to logits, sampled tokens or a loss
    flops              the cost of a pass
    devices            where a model runs, and in what precision
    peak               the FLOPs per second that a device can reach
    prepacking         the layout of the weights for decoding on a CPU

Shapes are written with B for the rows of a batch, T for the tokens of a row, and N for the tokens
of a flattened batch.

The attributes that hold modules and tensors give the tensors their names, such as
`layers.0.attention.body.qkv.weight`. Exports store those names, so the attributes are frozen.
"""
