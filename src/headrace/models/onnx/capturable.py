"""The operators that a graph may hold.

A replay repeats the kernels of one run, with their sizes, and does nothing on the host. So an operator is listed only
if its work is decided by shapes alone, apart from the inputs that are named below. Any other runs eagerly.
"""

_REDUCTIONS = [f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()]  # noqa: SIM905

_STANDARD = """
Abs Acos Acosh Add Affine AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization
BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike Ceil Celu CenterCropPad Clip
Col2Im Concat ConcatFromSequence Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh Crop CumProd CumSum
DFT DeformConv DepthToSpace DequantizeLinear Det Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand
EyeLike Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish Hardmax Identity ImageScaler
InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization
LpPool MatMul MatMulInteger Max MaxPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization MelWeightMatrix Min Mish Mod
Mul Neg NegativeLogLikelihoodLoss Not OneHot Optional OptionalGetElement OptionalHasElement Or PRelu Pad
ParametricSoftplus Pow QLinearConv QLinearMatMul QuantizeLinear RMSNormalization RNN Range Reciprocal Relu Reshape
Resize ReverseSequence RoiAlign RotaryEmbedding Round STFT Scale ScaledTanh Scatter ScatterElements ScatterND Selu
SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Shrink Sigmoid Sign
SimplifiedLayerNormalization Sin Sinh Size Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split
SplitToSequence Sqrt Squeeze Sub Sum SwiGLU Swish Tan Tanh TensorScatter TfIdfVectorizer ThresholdedRelu Tile TopK
Transpose Trilu Unsqueeze Upsample Where Xor
"""
_CLASSICAL = """
ArrayFeatureExtractor Binarizer Imputer LabelEncoder LinearClassifier LinearRegressor Normalizer OneHotEncoder
SVMClassifier SVMRegressor Scaler TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
"""
_FUSED = """
Attention BiasAdd BiasDropout BiasGelu BiasSoftmax BiasSplitGelu BitmaskDropout ComplexMul ComplexMulConj
ConvTransposeWithDynamicPads DequantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul EmbedLayerNormalization
ExpandDims FastGelu FusedConv FusedGemm FusedMatMul FusedMatMulActivation GatedRelativePositionBias GatherBlockQuantized
Gelu GemmFastGelu GemmaRotaryEmbedding GridSample GroupNorm GroupQueryAttention Irfft MatMulBnb4 MatMulIntegerToFloat
MatMulNBits MultiHeadAttention NhwcConv NhwcFusedConv NhwcMaxPool QAttention QEmbedLayerNormalization QGemm QLinearAdd
QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid
QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu Rfft RotaryEmbedding SkipGroupNorm SkipLayerNormalization
SkipSimplifiedLayerNormalization SwiGLU TransposeMatMul Trilu
"""
_OTHER_LAYOUTS = """
AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool GridSample
InstanceNormalization LRN MaxPool ReorderInput ReorderOutput Resize SpaceToDepth Upsample
"""

OPERATORS = {
    "": frozenset([*_STANDARD.split(), *_REDUCTIONS]),
    "ai.onnx.ml": frozenset(_CLASSICAL.split()),
    "com.microsoft": frozenset(_FUSED.split()),
    "com.microsoft.nchwc": frozenset(_OTHER_LAYOUTS.split()),
    "com.ms.internal.nhwc": frozenset(_OTHER_LAYOUTS.split()),
}
"""By domain."""

SIZES = {
    **dict.fromkeys(["ConstantOfShape", "Range", "MelWeightMatrix"], (0, 1, 2)),
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], (0,)),
    **dict.fromkeys(["Reshape", "Expand", "Tile", "TopK", "OneHot", "Split", "Squeeze", "Unsqueeze"], (1,)),
    **dict.fromkeys(["Upsample", "AffineGrid", "CenterCropPad", "ExpandDims", *_REDUCTIONS], (1,)),
    **dict.fromkeys(["SplitToSequence", "SequenceAt", "SequenceErase"], (1,)),
    **dict.fromkeys(["Slice", "Resize", "Col2Im", "DFT"], (1, 2, 3, 4)),
    **dict.fromkeys(["Pad", "STFT"], (1, 3)),
    **dict.fromkeys(["MaxUnpool", "ConvTransposeWithDynamicPads", "SequenceInsert"], (2,)),
    "GroupQueryAttention": (6,),
}
"""The inputs whose values decide an operator's output shape."""

CHECKED = {"Attention": (6,), "MultiHeadAttention": (8,), "MatMulNBits": (4,), "TensorScatter": (2,)}
"""The inputs whose values the engine checks or reads on the host, which a replay would leave out."""
