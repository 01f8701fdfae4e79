"""The flags of trtexec 8.5 to 11.1 and of `polygraphy run` that are no setting of ours."""

NONE, ONE, MANY = range(3)
"""How many values follow a flag. trtexec's always come after an equals sign."""

# These only time, log or save, or ask for what happens anyway.
_IGNORED = {
    NONE: """
        --avgRuns --avgTiming --calibProfile --dumpLayerInfo --dumpOptimizationProfile --dumpOutput
        --dumpProfile --dumpRawBindingsToFile --dumpRefit --duration --errorOnTimingCacheMiss
        --explicitBatch --explicitPrecision --exportLayerInfo --exportOutput --exportProfile
        --exportTimes --exposeDMA --idleTime --ignoreParsedPluginLibs --includeDataTransfers
        --infStreams --markUnfusedTensorsAsDebugTensors --maxShapesCalib --minShapesCalib
        --minTiming --monitorMemory --noBuilderCache --noCompilationCache --noCudaGraph
        --noDataTransfers --noSpinWait --nvtxMode --optShapesCalib --percentile
        --persistentCacheRatio --profilingVerbosity --runtimeCacheFile --saveAllDebugTensors
        --saveDebugTensors --saveEngine --separateProfileRun --serialized --setPluginsToSerialize
        --sleepTime --specializeStrategyDS --std --streams --tempdir --tempfileControls --threads
        --timeDeserialize --timeRefit --useCudaGraph --useGpu --useManagedMemory --useSpinWait
        --warmUp --asyncFileReader

        --disable-compilation-cache --do-shape-inference --error-on-timing-cache-miss --fail-fast
        --infinities-compare-equal --mark-unfused-tensors-as-debug-tensors
        --no-onnxruntime-shape-inference --no-reduce-inputs --no-reduce-outputs
        --no-save-all-tensors-to-one-file --sequential-runners --shape-inference
        --show-error-metrics-plot --show-heatmaps --show-output --silent --use-subprocess
    """,
    ONE: """
        --calib-base-cls --calibration-base-class --data-loader-backend-module --external-data-path
        --external-data-size-threshold --gen --gen-script --log-file
        --profiling-verbosity --quantile --regression-cutoff --save-accuracy-results --save-engine
        --save-error-metrics-plot --save-external-data --save-heatmaps --save-input-blob
        --save-input-data --save-inputs --save-onnx --save-outputs --save-results
        --save-tactic-replay --save-tactics --save-timing-cache --warm-up
    """,
    MANY: "--log-format --verbosity",
}
IGNORED = {flag: values for values, flags in _IGNORED.items() for flag in flags.split()}

# With these values a flag asks for our default, or for what these flags of ours do.
_MEANINGS = {
    "": """
        --allocationStrategy=static --maxAuxStreams=-1 --maxTactics=-1 --profile=0 --useProfile=0
        --runtimePlatform=SameAsBuild --sparsity=disable --useDLACore=-1 --useRuntime=full
        --l2LimitForTiling=-1 --weightStreamingBudget=-2

        --allocation-strategy=static --compare=simple --compare-func=simple --error-quantile=0.99
        --model-type=onnx --optimization-profile=0 --runtime-platform=same_as_build
        --providers=cpu --providers=CPUExecutionProvider
        --execution-providers=cpu --execution-providers=CPUExecutionProvider
    """,
    "--reference-provider=cuda": """
        --providers=cuda --providers=CUDAExecutionProvider
        --execution-providers=cuda --execution-providers=CUDAExecutionProvider
    """,
    "--min-cosine=0.997": "--compare=cosine_similarity --compare-func=cosine_similarity",
    "--native-instance-norm": "--onnx-flags=native_instancenorm",
}
MEANINGS = {word.lower(): ours for ours, words in _MEANINGS.items() for word in words.split()}

# Those of Polygraphy's that `MEANINGS` or `tool_lines` read the values of.
WITH_VALUES = {
    **dict.fromkeys(("--pool-limit", "--memory-pool-limit", "--cosine-similarity-threshold"), MANY),
    "--graph-optimization-level": ONE,
    **dict.fromkeys(("--allocation-strategy", "--model-type", "--optimization-profile"), ONE),
    **dict.fromkeys(("--compare", "--compare-func", "--error-quantile", "--onnx-flags"), MANY),
    **dict.fromkeys(("--providers", "--execution-providers"), MANY),
    "--runtime-platform": ONE,
}

_NOT_BUILT = "To reduce with such a build, run your own command with --check."
_REFUSED = {
    "Name the ONNX model: an engine, or a model in another format, cannot be reduced.": """
        --loadEngine --getPlanVersionOnly --refitFromOnnx --deploy --model --uff --uffInput
        --uffNHWC --batch --maxBatch

        --model-type --tf --tftrt --use-tftrt --minimum-segment-size --dynamic-op --ckpt
        --tf-outputs --save-pb --save-tensorboard --freeze-graph --gpu-memory-fraction
        --allow-growth --xla --save-timeline --opset
    """,
    "Leave it out: reduce finds the wrong nodes, and extra outputs can hide a fusion fault. "
    "--outputs chooses among the model's own.": """
        --markDebug --mark-debug --trt-outputs --trt-exclude-outputs --trt-outputs-by-type
        --onnx-outputs --onnx-exclude-outputs --onnx-outputs-by-type
    """,
    "Leave it out: it changes or removes the weights, and so the right outputs.": """
        --sparsity --stripWeights --stripAllWeights --weightless --strip-plan --ignore-external-data
    """,
    "One profile is built. Give the one that fails, with --min-shapes, --opt-shapes and "
    "--max-shapes.": "--profile --useProfile --optimization-profile",
    "Give one route with --setBuildRoute. reduce looks for a switch that cures the failure.": """
        --tuneBuildRoutes --tuneBuildRouteFile --tuningCacheFile --tuningResultFile --tuningSearch
        --tuningTimeOut --saveAllEngines --helpBuildRoute --continue --dryRun
    """,
    "Outputs are judged by --atol, --rtol, --check-error-stat, --min-cosine or --metric.": """
        --compare --compare-func --compare-func-script --postprocess --postprocess-func
        --postprocess-func-script --no-shape-check --check-average --error-quantile
        --index-tolerance --l2-threshold --l2-tolerance --psnr-threshold --psnr-tolerance
        --snr-threshold --snr-tolerance --lpips-threshold --lpips-tolerance
    """,
    "Give several samples as a folder, with --inputs and --expected.": "--refPair",
    "Use --input-formats and --output-formats.": """
        --tensor-dtypes --tensor-datatypes --all-tensor-dtypes --all-tensor-datatypes
        --tensor-formats --all-tensor-formats
    """,
    "The reference is ONNX Runtime on cpu or cuda. To test another provider, use --target "
    "onnxruntime --provider NAME.": "--providers --execution-providers --pluginref",
    "Put the weights' file beside the model.": "--external-data-dir --load-external-data --ext",
    "Convert the model first, or use fix --convert fp16.": "--fp-to-fp16",
    "Use --timing-cache.": "--load-tactics --load-tactic-replay",
    "One search does the work of both modes.": "--mode",
    _NOT_BUILT: """
        --adjustForDLA --allocationStrategy --buildDLAStandalone --computeCapabilities --consistency
        --cpuOnly --decomposableAttentions --distributiveIndependence --dumpKernelText
        --enablePluginOverride --heuristic --l2LimitForTiling --layerDeviceTypes --leanDLLPath
        --remoteAutoTuningConfig --reportCapabilityDLA --restricted --runtimePlatform --safe
        --safetyPlugins --uint8AsymmetricQuantizationDLA --useRuntime --weightStreamingBudget

        --allocation-strategy --decomposable-attentions --dla-workspace-allocation-strategy
        --enable-uint8-asymmetric-quantization-dla --load-runtime --onnx-flags --quantization-flags
        --runtime-platform --trt-config-script --trt-config-postprocess-script --trt-cpps
        --trt-network-postprocess-script --trt-npps --trt-safety-restricted
        --weight-streaming-budget
    """,
}
REFUSED = {flag: advice for advice, flags in _REFUSED.items() for flag in flags.split()}
