Version: "1"
Tensor-Parallel: "1"
SPLIT REASONING: Yes
Models:
  - Source: ./llama
    Name: first, second
    Device: cuda:0, cuda:1
    Context: 8K
