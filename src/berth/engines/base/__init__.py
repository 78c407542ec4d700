"""The interface between Berth and an inference engine. Nothing here imports a concrete engine.

Start with `EngineAdapter`. The planner may import only this package.
"""

from berth.engines.base.adapter import FORMAT_TITLES as FORMAT_TITLES
from berth.engines.base.adapter import EngineAdapter as EngineAdapter
from berth.engines.base.errors import FailureDiagnosis as FailureDiagnosis
from berth.engines.base.errors import describe_exit as describe_exit
from berth.engines.base.flags import FlagTable as FlagTable
from berth.engines.base.install import DeviceBackend as DeviceBackend
from berth.engines.base.install import EngineInstall as EngineInstall
from berth.engines.base.memory import CapacityRequest as CapacityRequest
from berth.engines.base.memory import DeviceBudget as DeviceBudget
from berth.engines.base.memory import MemoryEstimate as MemoryEstimate
from berth.engines.base.memory import MemoryEstimator as MemoryEstimator
from berth.engines.base.memory import find_largest as find_largest
from berth.engines.base.replica import CachePool as CachePool
from berth.engines.base.replica import Endpoint as Endpoint
from berth.engines.base.replica import LaunchCommand as LaunchCommand
from berth.engines.base.replica import MemoryUsage as MemoryUsage
from berth.engines.base.replica import ParallelConfig as ParallelConfig
from berth.engines.base.replica import PlacementGroupSpec as PlacementGroupSpec
from berth.engines.base.replica import ReplicaPlan as ReplicaPlan
from berth.engines.base.replica import ServedModelConfig as ServedModelConfig
from berth.engines.base.support import EngineCapabilities as EngineCapabilities
from berth.engines.base.support import EnginePriority as EnginePriority
from berth.engines.base.support import Supported as Supported
from berth.engines.base.support import Unsupported as Unsupported
from berth.engines.base.translate import RequestTranslator as RequestTranslator
from berth.engines.base.translate import TranslatedRequest as TranslatedRequest
