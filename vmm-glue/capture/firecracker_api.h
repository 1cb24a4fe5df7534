/*
 * A client of Firecracker's API. All requests share one connection, and so keep their order, also
 * when another process takes it over halfway; an HTTP library would open another.
 */
#pragma once

#include <jansson.h>

#include "support/error.h"
#include "vmm-glue/capture/monitor.h"

struct firecracker_api {
	struct monitor *monitor;
	unsigned unanswered; /* requests that have timed out */
};

/*
 * @request is like "GET /version". Takes @body, which may be NULL, as may @result. A signal does
 * not end the wait. -EREMOTEIO if Firecracker refuses.
 */
int firecracker_call(struct firecracker_api *api, const char *request, json_t *body,
		     json_t **result, struct layerfs_error *err);
