// Where one tenant's chats are saved: with the account, on the device or in the tab. A store has
//
//   place, [isInBrowser]        where and for how long, in words
//   find(search)                `{id, title, saved_at}` of the chats with all its words, latest first
//   read(id)                    `{revision, turns}`
//   write(id, revision, turns)  false if it already has this revision, or a later one
//   delete(id)                  one chat, or with no id all

import { call, send } from "../api.js";
import { isForgotten } from "../session/forgetting.js";
import { session } from "../session/session.js";
import { thisDevice, thisTab } from "../session/storage.js";
import { inDays } from "../ui/format.js";
import { folded } from "../ui/matching.js";
import { database } from "./database.js";

const FORMAT = 1;
const MOST_CHATS = 1000;
const LONGEST_TITLE = 120;

/** Without an account, chats last as long as the key does: the next person may have the same. */
export function storeFor({ tenant, chat_days: days }) {
  const { person, key } = session;
  if (person && days) return accountStore(tenant, days);
  if (!person && key === thisDevice.get("key"))
    return browserStore(tenant, database, "Saved in this browser only.");
  const remedy = key ? " To keep them, tick “Remember” when you enter your key." : "";
  return browserStore(tenant, tab, `Saved until this tab is closed.${remedy}`);
}

function accountStore(tenant, days) {
  // A save may end after the person has gone to another tenant.
  const headers = { "X-Cag-Tenant": tenant };
  return {
    place: `Saved with your account, for you alone, until unused for ${inDays(days)}.`,
    find: async (search) => (await call("v1/chats", { query: { search }, headers })).chats,
    read: (id) => call(`v1/chats/${id}`, { headers }),
    write: (id, revision, turns) =>
      send(`v1/chats/${id}`, {
        method: "PUT",
        headers,
        body: { format: FORMAT, revision, turns },
      }).catch((error) => (error.code === "chat_changed" ? false : Promise.reject(error))),
    delete: (id) => send(id ? `v1/chats/${id}` : "v1/chats", { method: "DELETE", headers }),
  };
}

/** Like `database`. */
const tab = {
  get: (id) => thisTab.get(`saved:${id}`),
  all: () =>
    thisTab
      .names()
      .filter((name) => name.startsWith("saved:"))
      .map(thisTab.get),
  put(chat) {
    if (!thisTab.set(`saved:${chat.id}`, chat))
      throw new Error("The browser's storage is full or blocked. Delete some chats.");
  },
  delete: (ids) => ids.forEach((id) => thisTab.set(`saved:${id}`, null)),
};

const idOf = (chat) => chat.id;

function browserStore(tenant, chats, place) {
  const own = async () =>
    (await chats.all())
      .filter((chat) => chat.tenant === tenant)
      .sort((a, b) => b.saved_at - a.saved_at);
  return {
    place,
    isInBrowser: true,
    async find(search) {
      const words = folded(search).match(/\S+/g);
      const hasWords = ({ turns }) => {
        const text = folded(turns.flatMap((turn) => [turn.question, turn.text]).join("\n"));
        return words.every((word) => text.includes(word));
      };
      return (await own()).filter((chat) => !words || hasWords(chat));
    },
    read: async (id) =>
      (await chats.get(id)) ?? Promise.reject(new Error("This chat has been deleted.")),
    async write(id, revision, turns) {
      const present = await chats.get(id);
      if (present?.revision >= revision) return false;
      if (isForgotten()) return true;
      const title = [...turns[0].question.slice(0, 1000)].slice(0, LONGEST_TITLE).join("");
      const saved_at = Date.now() / 1000;
      await chats.put({ format: FORMAT, tenant, id, revision, title, saved_at, turns });
      if (!present) await chats.delete((await own()).slice(MOST_CHATS).map(idOf));
      return true;
    },
    delete: async (id) => chats.delete(id ? [id] : (await own()).map(idOf)),
  };
}
