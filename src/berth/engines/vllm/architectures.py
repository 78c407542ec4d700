"""The architectures that vLLM implements.

The list only words advice. It refuses nothing, since another release or a plugin may have more.
"""

import re

from berth.checkpoints.checkpoint import Checkpoint

# The classes in the model registry of vLLM 0.36, without the ending that names their task.
_NAMES = """
    Afmoe AliceAI Alpamayo2Edge Alpamayo2Super Apertus Arcee Aria AudioFlamingo3 AXK1 Bagel
    BailingMoe BailingMoeV2 BailingMoeV2_5 BailingMoeV3 BailingMoeV3VL Beam Bee Bert
    BertSpladeSparseEmbedding BgeM3Embedding Blip2 Bloom Canary ChatGLM CLIP Cohere Cohere2
    Cohere2Moe Cohere2Vision CohereAsr CohereAsrV2 CohereCompass ColPali Cosmos3 Cosmos3Edge Cwm
    DeciLM Deepseek DeepseekOCR DeepseekOCR2 DeepseekV2 DeepseekV3 DeepseekV32
    DeepseekV3Bidirectional DeepseekV4 DeepseekV41 DeepseekVLV2 DiffusionGemma DomynEdge Dory
    Dots3Note DotsOCR Eagle2_5_VL EmbeddingGemma2 Emu3 Ergo Ernie4_5 Ernie4_5_Moe Ernie4_5_VLMoe
    Exaone Exaone4 Exaone4_5_ ExaoneMoE ExaoneMoe Falcon FalconH1 FireRedASR2 FlexOlmo Flint FunASR
    FunAudioChat Gemma Gemma2 Gemma3 Gemma3n Gemma3Text Gemma4 Gemma4Unified Glm Glm4 Glm4Moe
    Glm4MoeLite Glm4v GLM4V Glm4vMoe Glm5Next GlmAsr GlmMoeDsa GlmOcr GPT2 GPTBigCode GPTJ GPTNeoX
    GptOss Granite Granite4Vision GraniteDocling GraniteMoe GraniteMoeHybrid GraniteMoeShared
    GraniteMoeSWA GraniteSpeech GraniteSpeechPlus GraniteSWA Gte GteNew H2OVLChat HCXVisionV2
    HfMoondream HrmText HunYuanDenseV1 HunYuanMoEV1 HunYuanVL HybridAsr HyperCLOVAX HYV3 HYV4
    HYV4Flash HYV4FlashVL HYV4VL Idefics3 Inkling Inkling2 Inkling2Loop InternLM2 InternLM3 InternS1
    InternS1Pro InternS2Mobius InternS2Preview InternVL InternVLChat IQuestCoder IQuestLoopCoder
    Isaac Jais2 JinaEmbeddingsV3 K2Horizon KananaV KananaVDecide KimiK25 KimiK3 KimiK31 KimiLinear
    KimiVL Kolibri1 Laguna Lfm2 Lfm2Bidirectional Lfm2Moe Lfm2Vl Lfm3 Lfm3Audio Lfm3Omni Lfm3Vl
    LightOnOCR Llama Llama4 Llama_Nemotron_Nano_VL LlamaBidirectional LlamaNemotronVL Llava
    LlavaNext LlavaNextVideo LlavaOnevision LlavaOnevision2 LongcatFlash LongcatFlashNgram Mamba2
    Mellum MiDashengLM MiMo MiMoV2 MiMoV2Flash MiMoV2Omni MingV3ASR MiniCPM MiniCPM3 MiniCPM5MoE
    MiniCPMO MiniCPMOcr MiniCPMV MiniCPMV4_6 MiniCPMV4_7 MiniMaxM2 MiniMaxM3Sparse Ministral3
    Mistral Mistral3 MistralLarge3 MistralLarge4 Mixtral ModernBert ModernBertDecoder Molmo Molmo2
    Molmo3 Moondream3 MoonshotKimia MossAudio MossTranscribeDiarize MuseGlimmer MuseSpark Nanbeige
    Nemotron Nemotron3_5Transcribe Nemotron4 NemotronH NemotronH_Nano_Omni_Reasoning_V3
    NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3 NemotronH_Super_Omni_Reasoning_V3
    NemotronHPuzzle NemotronLabsDiffusion NemotronParse NomicBert NVLM_D Olmo Olmo2 Olmo3 Olmoe
    OlmoHybrid OmniASR OpenCUA OpenVLA OPT Orion Ovis Ovis2_5 Ovis2_6 Ovis2_6_Moe PaddleOCRVL
    PaliGemma PanguEmbedded PanguProMoEV2 PanguUltraMoE Param2MoE Phi Phi3 Phi3V Phi4 Phi4MM PhiMoE
    Pixtral Plamo3 QianfanOCR Qwen2 Qwen2_5_VL Qwen2_5OmniThinker Qwen2Audio Qwen2Moe Qwen2VL Qwen3
    Qwen3_5 Qwen3_5Moe Qwen3ASR Qwen3ASRRealtimeGeneration Qwen3Moe Qwen3Next Qwen3OmniMoeThinker
    Qwen3VL Qwen3VLMoe Qwen4Exp Qwen4Moe R RadioMBartPrefix Ricursive Rnj1 Roberta SarvamMLA
    SarvamMoE SeedOss Siglip Siglip2 SkyworkR1VChat SmolLM3 SmolVLM Solar StableLm Starcoder2 Step1
    Step3p5 Step3p7 Step3Text Step3VL Step5 StepVL Terratorch Ultravox UnlimitedOCR
    UnlimitedOCR2Text VaultGemma VibeVoiceAsr Voxtral VoxtralRealtimeGeneration
    VoyageQwen3BidirectionalEmbed Whisper XLMRoberta Youtu Zamba2 Zaya
"""
_FAMILIES = frozenset(_NAMES.split())
_TASK_ENDING = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")


def find_known_architecture(checkpoint: Checkpoint) -> str | None:
    """Return the first of the config's `architectures` that vLLM implements."""
    if checkpoint.config.get("quantization"):  # This is MLX's key, and vLLM cannot read its codes.
        return None
    names = checkpoint.config.get("architectures")
    for name in names if isinstance(names, list) else ():
        if _TASK_ENDING.sub("", short_name := str(name)[:80]) in _FAMILIES:
            return short_name
    return None
