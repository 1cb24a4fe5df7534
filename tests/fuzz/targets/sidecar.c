/* Any bytes as what a push has noted of a layer. Whatever is taken must be safe to send. */
#include "layers/remote/backends/sidecar.h"
#include "layers/remote/backends/oci.h"
#include "layers/remote/backends/s3.h"
#include "layers/remote/http/url.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/scratch_store.h"

#define DIGEST DIGEST_PREFIX "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
#define LOCATION "s3://bucket/prefix"
#define ROOT "https://registry.invalid/v2/"
#define TOPIC "topic"

static void make_seeds(void)
{
	fuzz_seed_text(DIGEST "\n" DIGEST " oci://registry.invalid/a");
	fuzz_seed_text(DIGEST "\n" LOCATION " " DIGEST " " ROOT "a/blobs/uploads/1?_state=x");
	fuzz_seed_text(DIGEST "\n{\"remote\":\"" LOCATION "\",\"id\":\"a%2Fb\","
			      "\"parts\":{\"1\":\"\\\"0f\\\"\",\"3\":\"e\"}}");
}

static bool is_upload(const char *note)
{
	json_auto_t *state = json_loads(note, 0, NULL);
	const char *id, *number;
	json_t *parts, *etag;

	if (!s3_upload_unpack(state, LOCATION, &id, &parts))
		return false;
	require(!strpbrk(id, "\r\n &#"));
	json_object_foreach (parts, number, etag)
		require(json_is_string(etag) && !strpbrk(json_string_value(etag), "<>&"));
	return true;
}

static bool is_session(const char *note)
{
	CLEANUP(freep)
	char *url = oci_session_unpack(note, LOCATION, &(struct digest){ DIGEST }, ROOT);

	require(!url || (url_same_origin(url, ROOT) && !strpbrk(url, " \r\n")));
	return url;
}

static bool run(const uint8_t *data, size_t len)
{
	const struct sidecar_key sidecar = { fuzz_store(), .encoding = { DIGEST } };
	CLEANUP(freep) char *name = string_format("%s." TOPIC, id_hex(&sidecar.layer).text);
	CLEANUP(freep) char *note = NULL;
	struct digest digest;

	require(name);
	fuzz_put(sidecar.store->area_fds[AREA_PARTIAL], name, data, len);
	note = sidecar_read(&sidecar, TOPIC);
	if (!note)
		return false;
	require(memcmp(data, DIGEST, strlen(DIGEST)) == 0);
	if (is_upload(note) || is_session(note))
		return true;
	*strchrnul(note, ' ') = '\0';
	return digest_parse(note, &digest);
}

FUZZ_TARGET(sidecar)
