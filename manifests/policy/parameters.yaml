# Refuses a parameter that is wrong whatever the plugin's config says, in the words of `cnpg-nstance check`.
# It restates cnpg/parameters.py, and tests/sandbox/install/test_parameter_policy.py compares the two.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cnpg-nstance-parameters
spec:
  # A stanza that cannot be judged goes through. The plugin checks it again anyway.
  failurePolicy: Ignore
  matchConstraints:
    # No subresource, so no write of a failover comes here.
    resourceRules:
      - apiGroups: [postgresql.cnpg.io]
        apiVersions: [v1]
        resources: [clusters]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: has-our-stanza-enabled
      expression: |-
        object.spec.?plugins.orValue([]).filter(plugin, plugin.name == 'cnpg.nstance.dev')
          .map(plugin, plugin.?enabled.orValue(true))[?0].orValue(false) == true
    # A backup cannot be corrected before it is restored, so a Cluster that Velero creates goes through.
    - name: is-new-or-changes-its-plugins
      expression: |-
        oldObject == null ? !('velero.io/restore-name' in object.metadata.?labels.orValue({}))
          : oldObject.spec.?plugins.orValue([]) != object.spec.plugins
  variables:
    - name: oldStanzas
      expression: |-
        oldObject == null ? [] : oldObject.spec.?plugins.orValue([]).filter(plugin, plugin.name == 'cnpg.nstance.dev')
    - name: wasEnabled
      expression: size(variables.oldStanzas) > 0 && variables.oldStanzas[0].?enabled.orValue(true)
    - name: before
      expression: "variables.wasEnabled ? variables.oldStanzas[0].?parameters.orValue({}) : {}"
    - name: after
      expression: object.spec.plugins.filter(plugin, plugin.name == 'cnpg.nstance.dev')[0].?parameters.orValue({})
    # Pieces of regular expressions. White space is what Python takes for it.
    - name: space
      expression: r'\s\v\x1c-\x1f\x85\pZ'
    - name: trimmed
      expression: "'(?s)[^' + variables.space + '](.*[^' + variables.space + '])?'"
    - name: listEntry
      expression: "'[^,' + variables.space + ']([^,]*[^,' + variables.space + '])?'"
    - name: unsafe
      expression: "'[^A-Za-z0-9._:/=,@+-]'"
    - name: variableKey
      expression: "'^vars[.][A-Za-z_][A-Za-z0-9_]{0,127}$'"
    # Only these are judged, so an earlier mistake blocks no other edit.
    - name: changed
      expression: |-
        variables.after.filter(key, !(key in variables.before) || variables.before[key] != variables.after[key])
          .map(key, {'key': string(key), 'raw': string(variables.after[key]),
                     'value': string(variables.after[key]).find(variables.trimmed)})
    - name: types
      expression: string(variables.after[?'fallbackTypes'].orValue('')).findAll(variables.listEntry)
    # Each distinct type adds 1 to the sum, since Kubernetes 1.30 has no distinct().
    - name: hasTooManyTypes
      expression: |-
        size(variables.types) > 8 &&
        variables.types.map(one, 1.0 / double(size(variables.types.filter(other, other == one)))).sum() > 8.5

    - name: keys
      expression: |-
        ['template', 'instanceType', 'subnetPool', 'shards', 'revision', 'rebuildReplicas', 'moveStrategy',
         'pausePoolers', 'maintenanceWindow', 'fallbackTypes', 'onDrain', 'sizing']
    - name: choices
      expression: |-
        {'rebuildReplicas': ['true', 'false'], 'moveStrategy': ['restart', 'surge'], 'pausePoolers': ['true', 'false'],
         'onDrain': ['wait', 'replace'], 'sizing': ['manual', 'auto']}

    # The nearest key is the one that shares most pairs of adjacent letters, for its length.
    - name: candidates
      expression: variables.keys + ['vars.<NAME>']
    - name: unknownKeys
      expression: |-
        variables.changed.filter(each, !(each.key in variables.keys) && !each.key.startsWith('vars.')).map(each,
          'Unknown parameter ' + strings.quote(each.key) + ': the nearest valid one is ' + strings.quote(
            each.key.matches('(?i)^v(ar|ra|as|rs)[a-z]*[.]') ? 'vars' + each.key.find('(?s)[.].*') :
            [variables.candidates.map(name,
              double(size([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15].filter(at,
                at + 2 <= size(name) && each.key.lowerAscii().contains(name.lowerAscii().substring(at, at + 2))))) /
              double(size(name) + size(each.key)))
            ].map(scores, variables.candidates[scores.indexOf(scores.max())])[0]
          ) + '. The parameters are ' + variables.keys.join(', ') + ' and vars.<NAME>.')

    # Each problem below is the end of a sentence about its parameter, or empty.
    - name: tooLong
      expression: "'is longer than 1024 characters'"
    - name: reachesAShell
      expression: "', but it reaches a root shell on the VM: use only letters, digits and ._:/=,@+-'"
    - name: typesProblem
      expression: |-
        variables.hasTooManyTypes ? 'lists more than 8 types: keep the best' :
        variables.types.join('').matches('[' + variables.space + ']') ? 'needs commas between its types' :
        variables.types.join('').matches(variables.unsafe) ?
          'holds ' + strings.quote(variables.types.join('').find(variables.unsafe)) + variables.reachesAShell : ''

    - name: windowAsWritten
      expression: string(variables.after[?'maintenanceWindow'].orValue(''))
    - name: window
      expression: variables.windowAsWritten.findAll('[^' + variables.space + ']+').join(' ')
    - name: daysAndHours
      expression: "'^[A-Za-z, -]+ TIME ?- ?(TIME|24:00)'.replace('TIME', '([01]?[0-9]|2[0-3]):[0-5][0-9]')"
    - name: times
      expression: variables.window.findAll('[0-9]+:[0-9]+', 2).map(time, int(time.replace(':', '')))
    - name: days
      expression: variables.window.find('^[A-Za-z, -]+').trim()
    - name: dayOrRange
      expression: |-
        '(?i)^DAY( ?- ?DAY)?$'.replace('DAY', '((mon|fri|sun)(day)?|tue(sday)?|wed(nesday)?|thu(rsday)?|sat(urday)?)')
    - name: badDays
      expression: |-
        variables.days.lowerAscii() == 'daily' ? [] :
        variables.days.split(',').map(part, part.trim()).filter(part, !part.matches(variables.dayOrRange))
    - name: zone
      expression: variables.window.substring(size(variables.window.find(variables.daysAndHours))).trim()
    # Those of the tzdata package. CEL's own look-up fails on an unknown zone, and a failure would let it through.
    - name: zones
      expression: |-
        '''Africa/Abidjan Africa/Accra Africa/Addis_Ababa Africa/Algiers Africa/Asmara Africa/Asmera Africa/Bamako
        Africa/Bangui Africa/Banjul Africa/Bissau Africa/Blantyre Africa/Brazzaville Africa/Bujumbura Africa/Cairo
        Africa/Casablanca Africa/Ceuta Africa/Conakry Africa/Dakar Africa/Dar_es_Salaam Africa/Djibouti Africa/Douala
        Africa/El_Aaiun Africa/Freetown Africa/Gaborone Africa/Harare Africa/Johannesburg Africa/Juba Africa/Kampala
        Africa/Khartoum Africa/Kigali Africa/Kinshasa Africa/Lagos Africa/Libreville Africa/Lome Africa/Luanda
        Africa/Lubumbashi Africa/Lusaka Africa/Malabo Africa/Maputo Africa/Maseru Africa/Mbabane Africa/Mogadishu
        Africa/Monrovia Africa/Nairobi Africa/Ndjamena Africa/Niamey Africa/Nouakchott Africa/Ouagadougou
        Africa/Porto-Novo Africa/Sao_Tome Africa/Timbuktu Africa/Tripoli Africa/Tunis Africa/Windhoek America/Adak
        America/Anchorage America/Anguilla America/Antigua America/Araguaina America/Argentina/Buenos_Aires
        America/Argentina/Catamarca America/Argentina/ComodRivadavia America/Argentina/Cordoba America/Argentina/Jujuy
        America/Argentina/La_Rioja America/Argentina/Mendoza America/Argentina/Rio_Gallegos America/Argentina/Salta
        America/Argentina/San_Juan America/Argentina/San_Luis America/Argentina/Tucuman America/Argentina/Ushuaia
        America/Aruba America/Asuncion America/Atikokan America/Atka America/Bahia America/Bahia_Banderas
        America/Barbados America/Belem America/Belize America/Blanc-Sablon America/Boa_Vista America/Bogota
        America/Boise America/Buenos_Aires America/Cambridge_Bay America/Campo_Grande America/Cancun America/Caracas
        America/Catamarca America/Cayenne America/Cayman America/Chicago America/Chihuahua America/Ciudad_Juarez
        America/Coral_Harbour America/Cordoba America/Costa_Rica America/Coyhaique America/Creston America/Cuiaba
        America/Curacao America/Danmarkshavn America/Dawson America/Dawson_Creek America/Denver America/Detroit
        America/Dominica America/Edmonton America/Eirunepe America/El_Salvador America/Ensenada America/Fort_Nelson
        America/Fort_Wayne America/Fortaleza America/Glace_Bay America/Godthab America/Goose_Bay America/Grand_Turk
        America/Grenada America/Guadeloupe America/Guatemala America/Guayaquil America/Guyana America/Halifax
        America/Havana America/Hermosillo America/Indiana/Indianapolis America/Indiana/Knox America/Indiana/Marengo
        America/Indiana/Petersburg America/Indiana/Tell_City America/Indiana/Vevay America/Indiana/Vincennes
        America/Indiana/Winamac America/Indianapolis America/Inuvik America/Iqaluit America/Jamaica America/Jujuy
        America/Juneau America/Kentucky/Louisville America/Kentucky/Monticello America/Knox_IN America/Kralendijk
        America/La_Paz America/Lima America/Los_Angeles America/Louisville America/Lower_Princes America/Maceio
        America/Managua America/Manaus America/Marigot America/Martinique America/Matamoros America/Mazatlan
        America/Mendoza America/Menominee America/Merida America/Metlakatla America/Mexico_City America/Miquelon
        America/Moncton America/Monterrey America/Montevideo America/Montreal America/Montserrat America/Nassau
        America/New_York America/Nipigon America/Nome America/Noronha America/North_Dakota/Beulah
        America/North_Dakota/Center America/North_Dakota/New_Salem America/Nuuk America/Ojinaga America/Panama
        America/Pangnirtung America/Paramaribo America/Phoenix America/Port-au-Prince America/Port_of_Spain
        America/Porto_Acre America/Porto_Velho America/Puerto_Rico America/Punta_Arenas America/Rainy_River
        America/Rankin_Inlet America/Recife America/Regina America/Resolute America/Rio_Branco America/Rosario
        America/Santa_Isabel America/Santarem America/Santiago America/Santo_Domingo America/Sao_Paulo
        America/Scoresbysund America/Shiprock America/Sitka America/St_Barthelemy America/St_Johns America/St_Kitts
        America/St_Lucia America/St_Thomas America/St_Vincent America/Swift_Current America/Tegucigalpa America/Thule
        America/Thunder_Bay America/Tijuana America/Toronto America/Tortola America/Vancouver America/Virgin
        America/Whitehorse America/Winnipeg America/Yakutat America/Yellowknife Antarctica/Casey Antarctica/Davis
        Antarctica/DumontDUrville Antarctica/Macquarie Antarctica/Mawson Antarctica/McMurdo Antarctica/Palmer
        Antarctica/Rothera Antarctica/South_Pole Antarctica/Syowa Antarctica/Troll Antarctica/Vostok Arctic/Longyearbyen
        Asia/Aden Asia/Almaty Asia/Amman Asia/Anadyr Asia/Aqtau Asia/Aqtobe Asia/Ashgabat Asia/Ashkhabad Asia/Atyrau
        Asia/Baghdad Asia/Bahrain Asia/Baku Asia/Bangkok Asia/Barnaul Asia/Beirut Asia/Bishkek Asia/Brunei Asia/Calcutta
        Asia/Chita Asia/Choibalsan Asia/Chongqing Asia/Chungking Asia/Colombo Asia/Dacca Asia/Damascus Asia/Dhaka
        Asia/Dili Asia/Dubai Asia/Dushanbe Asia/Famagusta Asia/Gaza Asia/Harbin Asia/Hebron Asia/Ho_Chi_Minh
        Asia/Hong_Kong Asia/Hovd Asia/Irkutsk Asia/Istanbul Asia/Jakarta Asia/Jayapura Asia/Jerusalem Asia/Kabul
        Asia/Kamchatka Asia/Karachi Asia/Kashgar Asia/Kathmandu Asia/Katmandu Asia/Khandyga Asia/Kolkata
        Asia/Krasnoyarsk Asia/Kuala_Lumpur Asia/Kuching Asia/Kuwait Asia/Macao Asia/Macau Asia/Magadan Asia/Makassar
        Asia/Manila Asia/Muscat Asia/Nicosia Asia/Novokuznetsk Asia/Novosibirsk Asia/Omsk Asia/Oral Asia/Phnom_Penh
        Asia/Pontianak Asia/Pyongyang Asia/Qatar Asia/Qostanay Asia/Qyzylorda Asia/Rangoon Asia/Riyadh Asia/Saigon
        Asia/Sakhalin Asia/Samarkand Asia/Seoul Asia/Shanghai Asia/Singapore Asia/Srednekolymsk Asia/Taipei
        Asia/Tashkent Asia/Tbilisi Asia/Tehran Asia/Tel_Aviv Asia/Thimbu Asia/Thimphu Asia/Tokyo Asia/Tomsk
        Asia/Ujung_Pandang Asia/Ulaanbaatar Asia/Ulan_Bator Asia/Urumqi Asia/Ust-Nera Asia/Vientiane Asia/Vladivostok
        Asia/Yakutsk Asia/Yangon Asia/Yekaterinburg Asia/Yerevan Atlantic/Azores Atlantic/Bermuda Atlantic/Canary
        Atlantic/Cape_Verde Atlantic/Faeroe Atlantic/Faroe Atlantic/Jan_Mayen Atlantic/Madeira Atlantic/Reykjavik
        Atlantic/South_Georgia Atlantic/St_Helena Atlantic/Stanley Australia/ACT Australia/Adelaide Australia/Brisbane
        Australia/Broken_Hill Australia/Canberra Australia/Currie Australia/Darwin Australia/Eucla Australia/Hobart
        Australia/LHI Australia/Lindeman Australia/Lord_Howe Australia/Melbourne Australia/NSW Australia/North
        Australia/Perth Australia/Queensland Australia/South Australia/Sydney Australia/Tasmania Australia/Victoria
        Australia/West Australia/Yancowinna Brazil/Acre Brazil/DeNoronha Brazil/East Brazil/West CET CST6CDT
        Canada/Atlantic Canada/Central Canada/Eastern Canada/Mountain Canada/Newfoundland Canada/Pacific
        Canada/Saskatchewan Canada/Yukon Chile/Continental Chile/EasterIsland Cuba EET EST EST5EDT Egypt Eire Etc/GMT
        Etc/GMT+0 Etc/GMT+1 Etc/GMT+10 Etc/GMT+11 Etc/GMT+12 Etc/GMT+2 Etc/GMT+3 Etc/GMT+4 Etc/GMT+5 Etc/GMT+6 Etc/GMT+7
        Etc/GMT+8 Etc/GMT+9 Etc/GMT-0 Etc/GMT-1 Etc/GMT-10 Etc/GMT-11 Etc/GMT-12 Etc/GMT-13 Etc/GMT-14 Etc/GMT-2
        Etc/GMT-3 Etc/GMT-4 Etc/GMT-5 Etc/GMT-6 Etc/GMT-7 Etc/GMT-8 Etc/GMT-9 Etc/GMT0 Etc/Greenwich Etc/UCT Etc/UTC
        Etc/Universal Etc/Zulu Europe/Amsterdam Europe/Andorra Europe/Astrakhan Europe/Athens Europe/Belfast
        Europe/Belgrade Europe/Berlin Europe/Bratislava Europe/Brussels Europe/Bucharest Europe/Budapest Europe/Busingen
        Europe/Chisinau Europe/Copenhagen Europe/Dublin Europe/Gibraltar Europe/Guernsey Europe/Helsinki
        Europe/Isle_of_Man Europe/Istanbul Europe/Jersey Europe/Kaliningrad Europe/Kiev Europe/Kirov Europe/Kyiv
        Europe/Lisbon Europe/Ljubljana Europe/London Europe/Luxembourg Europe/Madrid Europe/Malta Europe/Mariehamn
        Europe/Minsk Europe/Monaco Europe/Moscow Europe/Nicosia Europe/Oslo Europe/Paris Europe/Podgorica Europe/Prague
        Europe/Riga Europe/Rome Europe/Samara Europe/San_Marino Europe/Sarajevo Europe/Saratov Europe/Simferopol
        Europe/Skopje Europe/Sofia Europe/Stockholm Europe/Tallinn Europe/Tirane Europe/Tiraspol Europe/Ulyanovsk
        Europe/Uzhgorod Europe/Vaduz Europe/Vatican Europe/Vienna Europe/Vilnius Europe/Volgograd Europe/Warsaw
        Europe/Zagreb Europe/Zaporozhye Europe/Zurich Factory GB GB-Eire GMT GMT+0 GMT-0 GMT0 Greenwich HST Hongkong
        Iceland Indian/Antananarivo Indian/Chagos Indian/Christmas Indian/Cocos Indian/Comoro Indian/Kerguelen
        Indian/Mahe Indian/Maldives Indian/Mauritius Indian/Mayotte Indian/Reunion Iran Israel Jamaica Japan Kwajalein
        Libya MET MST MST7MDT Mexico/BajaNorte Mexico/BajaSur Mexico/General NZ NZ-CHAT Navajo PRC PST8PDT Pacific/Apia
        Pacific/Auckland Pacific/Bougainville Pacific/Chatham Pacific/Chuuk Pacific/Easter Pacific/Efate
        Pacific/Enderbury Pacific/Fakaofo Pacific/Fiji Pacific/Funafuti Pacific/Galapagos Pacific/Gambier
        Pacific/Guadalcanal Pacific/Guam Pacific/Honolulu Pacific/Johnston Pacific/Kanton Pacific/Kiritimati
        Pacific/Kosrae Pacific/Kwajalein Pacific/Majuro Pacific/Marquesas Pacific/Midway Pacific/Nauru Pacific/Niue
        Pacific/Norfolk Pacific/Noumea Pacific/Pago_Pago Pacific/Palau Pacific/Pitcairn Pacific/Pohnpei Pacific/Ponape
        Pacific/Port_Moresby Pacific/Rarotonga Pacific/Saipan Pacific/Samoa Pacific/Tahiti Pacific/Tarawa
        Pacific/Tongatapu Pacific/Truk Pacific/Wake Pacific/Wallis Pacific/Yap Poland Portugal ROC ROK Singapore Turkey
        UCT US/Alaska US/Aleutian US/Arizona US/Central US/East-Indiana US/Eastern US/Hawaii US/Indiana-Starke
        US/Michigan US/Mountain US/Pacific US/Samoa UTC Universal W-SU WET Zulu'''.findAll(r'\S+')
    # Some systems have these further names.
    - name: knowsZone
      expression: |-
        variables.zone in ['', 'localtime', 'posixrules'] ||
        variables.zone.substring(size(variables.zone.find('^(posix|right)/'))) in variables.zones
    - name: windowProblem
      expression: |-
        variables.window == '' ? '' :
        !variables.window.matches(variables.daysAndHours + '( [^ ]+)?$') ?
          'cannot be ' + strings.quote(variables.windowAsWritten) :
        variables.times[0] == variables.times[1] ? 'ends when it begins' :
        size(variables.badDays) > 0 ?
          'has ' + strings.quote(variables.badDays[0]) + ', which is no day or range of days' :
        !variables.knowsZone ? 'has the unknown time zone ' + strings.quote(variables.zone) : ''

    - name: variableProblems
      expression: |-
        variables.changed.filter(each, each.key.startsWith('vars.')).map(each, [each.key,
          each.key == 'vars.CNPG_NSTANCE_TAINT' ? 'is reserved: the plugin sets that variable itself' :
          !each.key.matches(variables.variableKey) ?
            'is no variable name: use up to 128 letters, digits and underscores, and no digit first' :
          each.raw.matches(variables.unsafe) ?
            'holds ' + strings.quote(each.raw.find(variables.unsafe)) + variables.reachesAShell :
          size(each.raw) > 1024 ? variables.tooLong : ''])
    - name: valueProblems
      expression: |-
        variables.changed.filter(each, each.key in variables.keys).map(each, [each.key,
          size(each.raw) > 1024 ? variables.tooLong :
          each.key in ['template', 'instanceType', 'subnetPool'] && each.value.matches(variables.unsafe) ?
            'holds ' + strings.quote(each.value.find(variables.unsafe)) + variables.reachesAShell :
          each.key in variables.choices && !(each.value.lowerAscii() in [''] + variables.choices[each.key]) ?
            'must be "' + variables.choices[each.key].join('" or "') + '", not ' + strings.quote(each.raw) :
          each.key == 'fallbackTypes' ? variables.typesProblem :
          each.key == 'maintenanceWindow' && variables.windowProblem != '' ?
            variables.windowProblem + ': write DAYS HH:MM-HH:MM [ZONE], as in "Sun 02:00-06:00 Europe/Berlin", ' +
            '"Mon-Fri 22:00-01:00" or "daily 03:00-04:00"' : ''])
    - name: faults
      expression: |-
        (variables.unknownKeys + (variables.valueProblems + variables.variableProblems).filter(pair, pair[1] != '')
          .map(pair, 'Parameter ' + strings.quote(pair[0]) + ' ' + pair[1] + '.')).join(' ')
  validations:
    - expression: variables.faults == ''
      # The API server drops a message of more than 5 KiB.
      messageExpression: "size(variables.faults) > 4000 ? variables.faults.substring(0, 4000) + '...' : variables.faults"
      message: A parameter of cnpg.nstance.dev is wrong. `cnpg-nstance check` says which.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cnpg-nstance-parameters
spec:
  policyName: cnpg-nstance-parameters
  validationActions: [Deny]
