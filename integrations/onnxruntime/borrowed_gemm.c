#include "borrowed_gemm.h"

/* A ModelProto whose one node is of type "n" in the domain "d", and gives the float output "y". */
static const char model[] = "\x08\x08" /* ir_version 8 */
                            "\x42\x05\x0a\x01"
                            "d"
                            "\x10\x01" /* opset_import */
                            "\x3a\x19\x12\x01"
                            "g" /* graph, and its name */
                            "\x0a\x09\x12\x01"
                            "y"
                            "\x22\x01"
                            "n"
                            "\x3a\x01"
                            "d" /* its node */
                            "\x62\x09\x0a\x01"
                            "y"
                            "\x12\x04\x0a\x02\x08\x01"; /* its output */

static OrtStatus *create_gemm(const OrtKernelInfo *info, OrtOpAttr **attributes, OrtOp **op) {
    const float alpha = 1, beta = 0;
    const int64_t transpose_a = 0, transpose_b = 1;
    TRY(ort->CreateOpAttr("alpha", &alpha, 1, ORT_OP_ATTR_FLOAT, &attributes[0]));
    TRY(ort->CreateOpAttr("beta", &beta, 1, ORT_OP_ATTR_FLOAT, &attributes[1]));
    TRY(ort->CreateOpAttr("transA", &transpose_a, 1, ORT_OP_ATTR_INT, &attributes[2]));
    TRY(ort->CreateOpAttr("transB", &transpose_b, 1, ORT_OP_ATTR_INT, &attributes[3]));
    return ort->CreateOp(info, "Gemm", "", 13, (const char *[]){"T"},
                         (ONNXTensorElementDataType[]){TYPE(FLOAT)}, 1,
                         (const OrtOpAttr *const *)attributes, 4, 2, 1, op);
}

#pragma GCC diagnostic ignored "-Wunused-parameter" /* the runtime fixes these signatures */
// NOLINTBEGIN(misc-unused-parameters)

static void *create_borrower(const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info) {
    OrtOpAttr *attributes[4] = {0};
    succeeded(create_gemm(info, attributes, &((borrowed_gemm *)op)->op));
    for (size_t n = 0; n < COUNT(attributes); n++)
        ort->ReleaseOpAttr(attributes[n]);
    return NULL;
}

static const char *node_type(const OrtCustomOp *op) { return "n"; }
static const char *cpu_provider(const OrtCustomOp *op) { return NULL; }
static size_t no_inputs(const OrtCustomOp *op) { return 0; }
static size_t one_output(const OrtCustomOp *op) { return 1; }
static ONNXTensorElementDataType of_floats(const OrtCustomOp *op, size_t n) { return TYPE(FLOAT); }
static void destroy_borrower(void *kernel) {}

static OrtCustomOpInputOutputCharacteristic required(const OrtCustomOp *op, size_t n) {
    return INPUT_OUTPUT_REQUIRED;
}

// NOLINTEND(misc-unused-parameters)

static OrtStatus *create_session(borrowed_gemm *gemm, OrtSessionOptions *options) {
    gemm->borrower = (OrtCustomOp){.version = 8, /* the first that has these fields */
                                   .CreateKernel = create_borrower,
                                   .GetName = node_type,
                                   .GetExecutionProviderType = cpu_provider,
                                   .GetInputType = of_floats,
                                   .GetInputTypeCount = no_inputs,
                                   .GetOutputType = of_floats,
                                   .GetOutputTypeCount = one_output,
                                   .KernelDestroy = destroy_borrower,
                                   .GetInputCharacteristic = required,
                                   .GetOutputCharacteristic = required};
    TRY(ort->CreateCustomOpDomain("d", &gemm->domain));
    TRY(ort->CustomOpDomain_Add(gemm->domain, &gemm->borrower));
    TRY(ort->AddCustomOpDomain(options, gemm->domain));
    TRY(ort->SetIntraOpNumThreads(options, 1));
    TRY(ort->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
    return create_own_session(model, sizeof model - 1, options, &gemm->session);
}

bool borrow_gemm(borrowed_gemm *gemm) {
    OrtSessionOptions *options;
    if (!gemm->domain && succeeded(ort->CreateSessionOptions(&options))) {
        succeeded(create_session(gemm, options));
        ort->ReleaseSessionOptions(options);
    }
    return gemm->session && gemm->op;
}

void release_gemm(borrowed_gemm *gemm) {
    if (gemm->op) ort->ReleaseOp(gemm->op);
    if (gemm->session) ort->ReleaseSession(gemm->session);
    if (gemm->domain) ort->ReleaseCustomOpDomain(gemm->domain);
}

static OrtStatus *wrap(matrix m, OrtValue **tensor) {
    return ort->CreateTensorWithDataAsOrtValue(
        cpu_memory, m.data, (size_t)(m.rows * m.columns) * sizeof(float),
        (int64_t[]){m.rows, m.columns}, 2, TYPE(FLOAT), tensor);
}

OrtStatus *multiply_by_transpose(const node_run *run, const borrowed_gemm *gemm, matrix a, matrix b,
                                 float *product) {
    OrtValue *tensors[3] = {0};
    OrtStatus *status = wrap(a, &tensors[0]);
    if (!status) status = wrap(b, &tensors[1]);
    if (!status) status = wrap((matrix){product, a.rows, b.rows}, &tensors[2]);
    if (!status)
        status = ort->InvokeOp(run->context, gemm->op, (const OrtValue *const *)tensors, 2,
                               &tensors[2], 1);
    for (size_t n = 0; n < COUNT(tensors); n++)
        ort->ReleaseValue(tensors[n]);
    return status;
}
