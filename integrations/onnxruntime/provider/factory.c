/* The plug-in's entry points, and the factory that gives each session a provider. */
#include "common/run.h"
#include "provider/provider.h"

static const char *runtime_version;

#pragma GCC diagnostic ignored "-Wunused-parameter" /* the runtime fixes these signatures */
// NOLINTBEGIN(misc-unused-parameters)

static void release_provider(OrtEpFactory *factory, OrtEp *base) { free_provider(base); }

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t count,
                                  const OrtSessionOptions *options, const OrtLogger *logger,
                                  OrtEp **result) {
    return new_provider(options, logger, runtime_version, result);
}

static OrtStatus *offer_cpu(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                            size_t count, OrtEpDevice **offered, size_t room,
                            size_t *offered_count) {
    *offered_count = 0;
    for (size_t n = 0; n < count && room && !*offered_count; n++) {
        if (ort->HardwareDevice_Type(devices[n]) != OrtHardwareDeviceType_CPU) continue;
        TRY(ep_api->CreateEpDevice(factory, devices[n], NULL, NULL, offered));
        *offered_count = 1;
    }
    return NULL;
}

static const char *factory_name(const OrtEpFactory *factory) { return NAME; }
static const char *factory_version(const OrtEpFactory *factory) { return BANDATTN_VERSION; }
static uint32_t no_vendor_id(const OrtEpFactory *factory) { return 0; }
static bool no_streams(const OrtEpFactory *factory) { return false; }

static OrtStatus *no_transfers(OrtEpFactory *factory, OrtDataTransferImpl **transfer) {
    *transfer = NULL;
    return NULL;
}

BANDATTN_API OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *base,
                                          const OrtLogger *logger, OrtEpFactory **factories,
                                          size_t room, size_t *count) {
    static OrtEpFactory factory = {.ort_version_supported = PLUGIN_API_VERSION,
                                   .GetName = factory_name,
                                   .GetVendor = factory_name,
                                   .GetSupportedDevices = offer_cpu,
                                   .CreateEp = create_provider,
                                   .ReleaseEp = release_provider,
                                   .GetVendorId = no_vendor_id,
                                   .GetVersion = factory_version,
                                   .CreateDataTransfer = no_transfers,
                                   .IsStreamAware = no_streams};
    const OrtApi *api = base->GetApi(PLUGIN_API_VERSION);
    if (!api)
        return base->GetApi(1)->CreateStatus(ORT_FAIL, NAME " needs ONNX Runtime 1.24 or later");
    if (ort && ort != api)
        return api->CreateStatus(
            ORT_FAIL, NAME " already serves another copy of ONNX Runtime in "
                           "this process: register a copy of the plug-in's file with this one");
    ort = api;
    runtime_version = base->GetVersionString();
    ep_api = ort->GetEpApi();
    TRY(prepare_runs());
    *count = room > 0;
    if (room) factories[0] = &factory;
    return NULL;
}

BANDATTN_API OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) { return NULL; }

// NOLINTEND(misc-unused-parameters)
