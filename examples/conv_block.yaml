base: quickstart
extensions: [conv_block.py]

model:
  block: conv
  swiglu: false # so that the convolution is the only difference between the blocks
  width: 128
  patch: 2 # 2 x 2 tokens, so that they have neighbours

components:
  conv: {kernel_size: 3}
