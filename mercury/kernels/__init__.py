"""The operations that have a fast implementation, in C for CPUs or in Triton for GPUs.

Each also has a reference in plain PyTorch, and `dispatch` decides which of the three runs.

    matmul, norm       matrix products, embedding lookups and RMSNorm
    quantised          FP8 and int8 codes with a scale for each row
    attention          masked attention for training on a CPU
    flex               FlexAttention, for training on a GPU
    fp8_rows           quantising activations to FP8, in Triton
    paging             what a paged attention kernel is told about a pass
    paged_attention    attention over the paged KV cache, in Triton
    sampling/          the output head and the drawing of tokens
    head_loss          the output head and a loss, without ever holding all the logits
    score_entropy      the diffusion losses and their gradients, in Triton
    checks             a kernel's check against PyTorch on its first use
    native/            the C kernels, and the recording and replay of a whole pass

Some words have one meaning throughout:

    packed        A weight is packed when it is stored in the layout that the C matmul reads.
    quantised     A weight or a KV-cache page is quantised when it is stored as FP8, int8 or int4.
    matmul tile   The rows and columns of a product's result that are summed in registers at once.
    query tile    A group of consecutive queries for which attention is computed together.
    vocab tile    A slice of the vocabulary, over which logits are reduced together.
"""
