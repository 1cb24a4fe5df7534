#include "layers/remote/backends/sidecar.h"

#include <fcntl.h>

#include "layers/remote/http/url.h"
#include "layers/store/staging.h"
#include "support/io.h"

#define MAX_SIDECAR_BYTES (4 * MIB)

struct sidecar_name {
	char text[ID_HEX_DIGITS + 32];
};

static struct sidecar_name sidecar_name(const struct sidecar_key *sidecar, const char *suffix)
{
	struct sidecar_name name;

	snprintf(name.text, sizeof(name.text), "%s.%s", id_hex(&sidecar->layer).text, suffix);
	return name;
}

char *sidecar_read(const struct sidecar_key *sidecar, const char *suffix)
{
	size_t len, skipped = strlen(sidecar->encoding.text) + 1;
	CLEANUP(freep) char *text = NULL;

	if (store_read(sidecar->store, AREA_PARTIAL, sidecar_name(sidecar, suffix).text,
		       MAX_SIDECAR_BYTES, &text, &len, NULL) < 0 ||
	    len < skipped || !string_starts(text, sidecar->encoding.text))
		return NULL;
	return strdup(text + skipped);
}

void sidecar_write(const struct sidecar_key *sidecar, const char *suffix, const char *text)
{
	CLEANUP(freep) char *content = string_format("%s\n%s", sidecar->encoding.text, text);
	CLEANUP(staging_freep) struct staging *staging = NULL;

	if (content && staging_begin(sidecar->store, &staging, NULL) == 0 &&
	    staging_put(staging, AREA_PARTIAL, sidecar_name(sidecar, suffix).text, content,
			strlen(content), NULL) == 0)
		staging_publish(staging, NULL);
}

void sidecar_write_private(const struct sidecar_key *sidecar, const char *suffix, const char *text)
{
	CLEANUP(freep) char *content = string_format("%s\n%s", sidecar->encoding.text, text);
	CLEANUP(closep) int fd = -1;

	sidecar_remove(sidecar, suffix);
	fd = openat(sidecar->store->area_fds[AREA_PARTIAL], sidecar_name(sidecar, suffix).text,
		    O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (content && fd >= 0)
		write_all(fd, content, strlen(content));
}

void sidecar_remove(const struct sidecar_key *sidecar, const char *suffix)
{
	unlinkat(sidecar->store->area_fds[AREA_PARTIAL], sidecar_name(sidecar, suffix).text, 0);
}
