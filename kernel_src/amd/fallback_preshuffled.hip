// The fallback kernel for a preshuffled weight.
#define PRESHUFFLED_WEIGHT
#include "amd/preshuffled_operand.h"
#include "amd/fallback.hip"
