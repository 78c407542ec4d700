from berth.inference.executors.torch.executor import TorchEmbedder as TorchEmbedder
