#include "vmm-glue/capture/firecracker_api.h"

#include <string.h>

#include "support/cleanup.h"
#include "support/text.h"

#define STATUS_PREFIX "HTTP/1."
#define END_OF_HEAD "\r\n\r\n"
#define LENGTH_HEADER "\r\nContent-Length:"

/* -EAGAIN until a whole reply is there. */
static int take_reply(struct monitor *monitor, bool *succeeded, json_t **body)
{
	const char *text = monitor->unread.items, *end, *length;
	size_t head_len, body_len = 0;

	if (monitor->unread.count < sizeof(STATUS_PREFIX "1 200"))
		return -EAGAIN;
	if (!string_starts(text, STATUS_PREFIX))
		return -EPROTO;
	end = strstr(text, END_OF_HEAD);
	if (!end)
		return -EAGAIN;
	head_len = (size_t)(end - text) + strlen(END_OF_HEAD);
	length = strcasestr(text, LENGTH_HEADER);
	if (length && length < end)
		body_len = strtoul(length + strlen(LENGTH_HEADER), NULL, 10);
	if (monitor->unread.count - head_len < body_len)
		return -EAGAIN;
	*succeeded = text[strlen(STATUS_PREFIX "1 ")] == '2';
	json_decref(*body);
	*body = json_loadb(text + head_len, body_len, 0, NULL);
	monitor_consume(monitor, head_len + body_len);
	return 0;
}

static int await_reply(struct firecracker_api *api, bool *succeeded, json_t **body)
{
	const uint64_t deadline = monitor_deadline(MONITOR_REPLY_SECONDS);
	int ret = 0;

	for (api->unanswered++; ret == 0 && api->unanswered > 0;) {
		ret = take_reply(api->monitor, succeeded, body);
		if (ret == 0)
			api->unanswered--;
		else if (ret == -EAGAIN)
			ret = monitor_receive(api->monitor, deadline);
	}
	return ret;
}

static int send_request(const struct monitor *monitor, const char *request, const json_t *body)
{
	CLEANUP(freep) char *json = body ? json_dumps(body, JSON_COMPACT) : strdup("");
	CLEANUP(freep) char *text = NULL;

	if (json)
		text = string_format("%s HTTP/1.1" LENGTH_HEADER " %zu" END_OF_HEAD "%s", request,
				     strlen(json), json);
	return text ? monitor_send(monitor, text, -1) : -ENOMEM;
}

int firecracker_call(struct firecracker_api *api, const char *request, json_t *body,
		     json_t **result, struct layerfs_error *err)
{
	const char *path = api->monitor->path;
	json_auto_t *reply = NULL;
	bool succeeded = false;
	int ret = send_request(api->monitor, request, body) ?: await_reply(api, &succeeded, &reply);

	json_decref(body);
	if (ret == -EPROTO)
		return error_set(err, ret, "%s is not Firecracker's API socket", path);
	if (ret < 0)
		return error_cause(err, ret, "%s: Firecracker did not answer %s", path, request);
	if (!succeeded)
		return error_set(err, -EREMOTEIO, "%s: Firecracker refused %s: %s", path, request,
				 json_string_value(json_object_get(reply, "fault_message")) ?: "?");
	if (result)
		*result = TAKE_PTR(reply);
	return 0;
}
