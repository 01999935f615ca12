#include "api/error.h"

#include <stdarg.h>
#include <stdio.h>

void ba_describe(bandattn_error *error, const char *format, ...) {
    if (!error) return;
    va_list values;
    va_start(values, format);
    (void)vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
}
