"""The ONNX operators that the front end takes. Any other is taken on constants alone."""

# ruff: noqa: SIM905

import onnx

from tuner.frontend.nodes import RUNTIME_DOMAIN, STANDARD_DOMAINS, with_inner_nodes

STANDARD_OPERATORS = frozenset(
    """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization Cast CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv
    ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp Expand Flatten
    Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater
    GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Identity If
    InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log
    LogSoftmax MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul Neg Not OneHot Or
    PRelu Pad Pow RMSNormalization RNN Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize RotaryEmbedding
    Round Scatter ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax
    Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh TensorScatter
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
    """.split()
)

_IN_THE_RUNTIMES_DOMAIN = """
    Attention BiasGelu EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul Gelu
    GroupQueryAttention MultiHeadAttention QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization
    """.split()
RUNTIME_OPERATORS = frozenset(
    ["SimplifiedLayerNormalization", *(f"{RUNTIME_DOMAIN}.{n}" for n in _IN_THE_RUNTIMES_DOMAIN)]
)
"""ONNX Runtime's own, which its optimiser and its model builder write. ONNX knows none of them."""

RESULTS_OF_ANOTHER_TYPE = {
    "EmbedLayerNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (1, 2),
    "SkipSimplifiedLayerNormalization": (1, 2),
}
"""Of those operators, the outputs that do not have the type of the float inputs."""

SUPPORTED_OPERATORS = STANDARD_OPERATORS | RUNTIME_OPERATORS

ALWAYS_FOLDED = frozenset("CumSum Mod Range ScatterND".split())
"""Exporters compute large masks and positions with them, which NumPy does in one step."""

_WRONG_IN_THE_REFERENCE = frozenset(
    "AveragePool BatchNormalization GRU GridSample LSTM LogSoftmax MaxPool RNN Softmax".split()
)
"""ONNX's evaluator gets some of their forms wrong."""

_RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)


def is_foldable(node: onnx.NodeProto) -> bool:
    """Whether ONNX's evaluator may work it out ahead, if it reads only constants."""
    return all(
        part.domain in STANDARD_DOMAINS
        and onnx.defs.has(part.op_type)
        and part.op_type not in _WRONG_IN_THE_REFERENCE | _RANDOM
        for part in with_inner_nodes([node])
    )
