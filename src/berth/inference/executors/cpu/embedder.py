from berth.inference.executors.cpu.executor import CpuEmbedder as CpuEmbedder
