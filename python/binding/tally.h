/* What Python tells the tally of `bandattn run`. */
#ifndef BINDING_TALLY_H
#define BINDING_TALLY_H

#include <Python.h>

extern PyMethodDef tally_methods[];

#endif
